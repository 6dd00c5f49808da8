title: Robustness to initialisation
task: fit
methods: [gaussian, sine]
flags: {init: [ours, torch, xavier, kaiming, siren], optimizer: [adam, soap]}
steps: 1000
