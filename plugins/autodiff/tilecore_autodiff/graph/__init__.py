"""The form that programs are differentiated in: tiles that never change, and the steps that compute them."""
