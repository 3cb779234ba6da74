"""The absolute errors, in samples, that Houégnigan et al. publish for sets 1 to 8.

The paper's two tables have no captions. The first is taken as the standard deviation and the second as the mean.
"""

MEAN = {
    "MLPA": (0.98, 2.13, 4.86, 6.60, 8.55, 13.09, 18.74, 8.84),
    "MLPB": (5.56, 3.46, 6.88, 9.23, 12.12, 17.66, 23.27, 11.62),
    "MLPC": (0.98, 2.19, 4.86, 8.55, 11.15, 16.49, 18.95, 8.84),
    "MLPD": (5.56, 3.19, 6.69, 9.05, 11.43, 16.57, 19.49, 11.62),
    "scot": (0.40, 196.74, 181.46, 171.46, 161.99, 147.86, 138.76, 171.77),
    "phat": (0.16, 196.38, 181.09, 171.02, 161.57, 147.38, 138.22, 171.35),
    "unbiased": (0.0, 222.51, 271.72, 292.26, 304.85, 313.32, 312.02, 274.01),
    "aed": (43.29, 207.95, 200.99, 197.93, 195.04, 191.80, 191.41, 199.54),
}
STD = {
    "MLPA": (1.32, 8.89, 16.55, 19.43, 21.82, 26.29, 30.23, 23.35),
    "MLPB": (12.30, 11.29, 17.74, 21.67, 25.62, 27.92, 31.81, 26.95),
    "MLPC": (1.32, 8.78, 16.55, 18.22, 20.00, 25.30, 29.33, 23.31),
    "MLPD": (12.30, 11.60, 18.78, 22.33, 25.88, 30.40, 32.39, 26.95),
    "scot": (8.16, 115.97, 113.59, 110.61, 107.11, 100.01, 94.95, 110.85),
    "phat": (3.86, 115.70, 113.27, 110.21, 106.70, 99.47, 94.24, 110.48),
    "unbiased": (0.0, 119.86, 114.09, 106.84, 102.86, 102.37, 106.29, 117.78),
    "aed": (32.86, 79.63, 78.34, 78.47, 78.82, 79.08, 78.87, 79.61),
}
# The shipped MLP and the tuned network stand beside the paper's best.
ALIASES = {"chirp_mlp": "MLPA", "chirp_tuned": "MLPA"}


def published(method: str, dataset: int) -> dict[str, float | None]:
    """The columns ``published_mean`` and ``published_std``, empty for a method that the paper lacks."""
    name = ALIASES.get(method, method)
    tables = {"published_mean": MEAN, "published_std": STD}
    return {column: table[name][dataset - 1] if name in table else None for column, table in tables.items()}
