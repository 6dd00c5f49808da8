# The widths give each field 40,000 to 55,000 parameters.
title: B-KAN's knots, beside MLPs at equal parameters and equal time
methods: [bkan-nerf]
flags: {num-layers: 4}
variants:
  shared: {knots: shared, layer-width: 48}
  fixed: {knots: fixed, layer-width: 48}
  per-edge: {knots: per-edge, layer-width: 24, head-width: 16}
  Gaussian MLP: {activation: gaussian, layer-width: 112}
  ReLU MLP: {activation: relu, layer-width: 112}
seconds: 15
