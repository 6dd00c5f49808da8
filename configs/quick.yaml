title: Gaussian, sine and ReLU, with and without the encoding
methods: [gaussian-nerf, sine-nerf, relu-nerf]
flags: {num-layers: 4, layer-width: 128, encoding: [frequency, none]}
scenes: [builtin:scene]
seeds: [0, 1]
seconds: 20
