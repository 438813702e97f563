"""Value an option by Monte Carlo on a cluster that grows from nothing, is shrunk while it is busy,
and returns to nothing. No batch is lost, and none runs twice."""

import math
import random
import statistics
import time
from concurrent.futures import as_completed

import ebbtide

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.03, 0.25, 1.0
BATCHES, PATHS = 48, 400_000


def value_batch(seed):
    normal = random.Random(seed).gauss
    drift = (RATE - VOLATILITY**2 / 2) * YEARS
    spread = VOLATILITY * math.sqrt(YEARS)
    payoffs = (max(SPOT * math.exp(normal(drift, spread)) - STRIKE, 0) for _ in range(PATHS))
    return math.exp(-RATE * YEARS) * sum(payoffs) / PATHS, ebbtide.context().attempt


def black_scholes():
    spread, cdf = VOLATILITY * math.sqrt(YEARS), statistics.NormalDist().cdf
    d = (math.log(SPOT / STRIKE) + RATE * YEARS) / spread + spread / 2
    return SPOT * cdf(d) - STRIKE * math.exp(-RATE * YEARS) * cdf(d - spread)


with ebbtide.LocalCluster(max_nodes=4, cpu=1) as cluster, cluster.client() as client:
    futures = [client.submit(value_batch, seed) for seed in range(BATCHES)]
    for finished, _ in enumerate(as_completed(futures), start=1):
        if finished == BATCHES // 3:
            print(f"{finished} of {BATCHES} batches are done. The last: {client.why(futures[-1])}.")
            print("Shrinking to 2 nodes while all are busy.\n")
            cluster.adapt(maximum=2)
    while client.status().nodes:
        time.sleep(0.1)
    for event in client.status().events:
        print(f"{event.seconds:5.2f} s  {event.node}  {event.action:<9} {event.reason}")

values, attempts = zip(*(future.result() for future in futures), strict=True)
error = statistics.stdev(values) / math.sqrt(BATCHES)
print(f"\nValue: {statistics.mean(values):.4f} ± {error:.4f} (exactly {black_scholes():.4f})")
print(f"Batches that ran twice: {sum(attempts) - BATCHES}")
