"""Other people's figures. A report shows them apart from its own, with their protocol."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Published:
    source: str
    protocol: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


_PAPER = 'Ramasinghe and Lucey, "Beyond Periodicity", ECCV 2022'

PUBLISHED = {
    "view-synthesis": Published(
        f"{_PAPER}, Figure 5",
        "The Blender scenes. Its released Lego config: half size, Adam at 5e-5 for 500,000 steps, 64 + 128 samples, "
        "a ReLU colour head, no use of the alphas.",
        ("Activation", "Settings", "PSNR", "SSIM"),
        (
            ("ReLU", "4 layers, encoding", "27.44", "0.922"),
            ("Gaussian", "4 layers, encoding", "31.13", "0.947"),
            ("ReLU", "8 layers, none", "26.55", "0.918"),
            ("Gaussian", "8 layers, none", "31.17", "0.949"),
            ("ReLU", "8 layers, encoding", "30.91", "0.941"),
            ("Gaussian", "8 layers, encoding", "31.58", "0.951"),
        ),
    ),
    "few-views": Published(
        "FINER's protocol; figures from third parties' transcriptions",
        "25 views at 200×200, 37,500 steps of 4,096 rays.",
        ("Method", "Lego PSNR", "Mic PSNR"),
        (
            ("ReLU with encoding", "25.90", "26.38"),
            ("WIRE", "25.76", "32.35"),
            ("Gaussian", "28.29", "33.59"),
            ("SIREN", "29.60", "33.28"),
            ("FINER", "30.04", "33.96"),
            ("SL2A", "30.63", "33.88"),
            ("CAFE", "31.86", ""),
        ),
    ),
    "images": Published(
        f"{_PAPER}, Table 2",
        "PSNR on the natural, text and noise images of Tancik et al., after 3,000 epochs.",
        ("Activation", "Natural", "Text", "Noise"),
        (
            ("ReLU", "20.42", "18.49", "10.82"),
            ("Tanh", "16.91", "16.19", "9.66"),
            ("SoftPlus", "16.03", "15.77", "9.71"),
            ("SiLU", "17.59", "17.43", "11.21"),
            ("Gaussian", "33.43", "36.17", "11.78"),
            ("Laplacian", "33.01", "36.29", "11.01"),
            ("Quadratic", "32.90", "35.55", "11.67"),
            ("Multi-quadratic", "33.11", "36.20", "11.29"),
            ("ExpSin", "32.99", "35.89", "11.45"),
            ("Super-Gaussian", "33.12", "35.57", "11.33"),
        ),
    ),
}
