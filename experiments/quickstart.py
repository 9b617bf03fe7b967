"""Fits Old Faithful, says how the bandwidth search ended, and saves a picture.

Usage: python experiments/quickstart.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt

import jaxkde

data = jaxkde.datasets.faithful()
kde = jaxkde.fit(data)
print(kde.selection)

grid = kde.grid()
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
contours = ax.contourf(*grid.axes, grid.density.T, levels=12, cmap="Blues")
ax.scatter(*data.T, s=5, color="black", alpha=0.5, linewidths=0)
ax.set(xlabel="eruption (minutes)", ylabel="wait (minutes)", title="Old Faithful, full H by LSCV")
figure.colorbar(contours, label="density")
path = sys.argv[1] if len(sys.argv) > 1 else "faithful.png"
figure.savefig(path, dpi=110)
print(f"saved {path}")
