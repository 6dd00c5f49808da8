title: Robustness to initialisation
task: fit
methods: [gaussian, sine]
flags: {layer-width: 128, init: [ours, torch, xavier, kaiming, siren], optimizer: [adam, soap]}
steps: 500
