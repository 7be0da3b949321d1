"""The passes, from the Tile level to statements that the generator prints one for one."""
