title: Every method learns with every toggle
methods: [gaussian-nerf, quadratic-nerf, multi-quadratic-nerf, laplacian-nerf, super-gaussian-nerf, expsin-nerf,
          sine-nerf, relu-nerf]
flags: {encoding: [frequency, none], num-layers: [4, 8], samples-per-step: 4096}
steps: 400
