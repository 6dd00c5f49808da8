"""PSNR and SSIM of one folder of images against another: `python scripts/score.py RENDERS TRUTH`."""

import sys

from nerf_activations.cli import main

if __name__ == "__main__":
    main(["score", *sys.argv[1:]])
