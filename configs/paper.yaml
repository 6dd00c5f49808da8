title: The paper's view-synthesis table, under our recipe
methods: [relu-nerf, gaussian-nerf]
variants:
  4 layers, encoding: {num-layers: 4, encoding: frequency}
  8 layers, none: {num-layers: 8, encoding: none}
  8 layers, encoding: {num-layers: 8, encoding: frequency}
flags: {layer-width: 128}
steps: 1000
published: view-synthesis
