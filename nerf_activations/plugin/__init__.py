"""The nerfstudio plugin. Saved runs name the config classes here by path, so those never move."""
