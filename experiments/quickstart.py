"""Fits Old Faithful, says what the bandwidth search found, and saves a picture.

Usage: python experiments/quickstart.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt

import jaxkde

kde = jaxkde.fit(jaxkde.datasets.faithful())
print(kde)

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
jaxkde.plot.density(kde, ax).legend(title="probability inside", loc="upper left")
ax.set(xlabel="eruption (minutes)", ylabel="wait (minutes)", title="Old Faithful, default full H")
path = sys.argv[1] if len(sys.argv) > 1 else "faithful.png"
figure.savefig(path, dpi=110)
print(f"saved {path}")
