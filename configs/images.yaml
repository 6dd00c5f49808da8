title: The paper's Table 2, on natural, text and noise images
task: fit
methods: [relu, tanh, softplus, silu, gaussian, laplacian, quadratic, multi-quadratic, expsin, super-gaussian]
scenes: [builtin:text, builtin:noise]
flags: {layer-width: 128}
steps: 500
published: images
