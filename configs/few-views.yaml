# The protocol is at 200×200: give scenes of that size, or add downscale-factor 4 for the originals.
title: 25 views
methods: [gaussian-nerf, sine-nerf, finer, relu-nerf]
flags: {train-every: 4, num-layers: 4, layer-width: 128, encoding: [none, frequency]}
seconds: 600
published: few-views
