"""The passes that are NVIDIA's own. `offered` lists them."""
