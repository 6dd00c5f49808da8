title: The width of the Gaussian
task: fit
methods: [gaussian]
flags: {layer-width: 128, activation-parameters: [a=0.01, a=0.03, a=0.1, a=0.3, a=1]}
steps: 500
