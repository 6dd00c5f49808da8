title: Every activation, and B-KAN
methods: [gaussian, quadratic, multi-quadratic, laplacian, super-gaussian, expsin,
          relu, prelu, sine, tanh, sigmoid, silu, softplus, finer, gabor, sinc, bkan]
flags: {num-layers: 4, layer-width: 128, encoding: [frequency, none]}
steps: 600
