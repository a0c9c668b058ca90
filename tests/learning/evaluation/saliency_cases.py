"""Saliency maps and masks, with their scores from PySODMetrics 1.6.2.

PySODMetrics pins older versions of NumPy and scikit-image, so it is not a dependency. Where it is installed, run this
file to print the scores again.
"""

import numpy as np

PYSODMETRICS_SCORES = {  # MAE, maximum F, mean F, S-measure
    "good": (0.200928077, 1.0, 0.657319536, 0.756515524),
    "shifted": (0.138759121, 0.714529351, 0.517645958, 0.606052038),
    "inverted": (1.0, 0.0, 0.0, 0.0),
    "perfect": (0.0, 1.0, 1.0, 1.0),
    "blank": (0.176715177, 0.0, 0.0, 0.417186417),
    "no object": (0.249696303, 0.0, 0.0, 0.750303697),
    "all object": (0.750303697, 0.966781081, 0.505148158, 0.249696303),
    "one pixel": (0.11380702, 0.0, 0.0, 0.441950042),
}


def make_saliency_cases():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:37, :52]
    discs = np.stack([np.hypot(y - row, x - column) < 11 for row, column in ((9, 12), (20, 30), (30, 44))])
    noise = rng.random(discs.shape)
    single_pixel_mask = (y == 5) & (x == 7)
    pairs = {
        "good": (0.6 * discs + 0.4 * noise, discs),
        "shifted": (np.roll(discs, 5, axis=2) * noise, discs),
        "inverted": (1.0 - discs, discs),
        "perfect": (1.0 * discs, discs),
        "blank": (0 * noise, discs),
        "no object": (noise**3, np.zeros_like(discs)),
        "all object": (noise**3, np.ones_like(discs)),
        "one pixel": (noise[:1] ** 8, single_pixel_mask[None]),
    }
    return {name: (np.rint(maps * 255) / 255, masks) for name, (maps, masks) in pairs.items()}


if __name__ == "__main__":
    from py_sod_metrics import MAE, Fmeasure, Smeasure

    for name, (maps, masks) in make_saliency_cases().items():
        results = {}
        for metric in (MAE(), Fmeasure(), Smeasure()):
            for saliency, mask in zip(maps, masks, strict=True):
                metric.step(saliency, mask, normalize=False)
            results |= metric.get_results()
        curve = results["fm"]["curve"][:255]  # its last threshold, 0, marks every pixel
        scores = (results["mae"], curve.max(), curve.mean(), results["sm"])
        print(f'    "{name}": {tuple(round(float(score), 9) for score in scores)},')
