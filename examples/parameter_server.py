"""Fit a line with a parameter server whose node is drained in the middle of training.

The server moves with its state, and every update is applied exactly once.
"""

import random
from concurrent.futures import wait

import ebbtide

TRAINERS, STEPS = 3, 1500


class ParameterServer:
    def __init__(self, rate):
        self.rate, self.weights, self.updates = rate, [0.0, 0.0], 0

    def push(self, gradient):
        self.weights = [w - self.rate * g for w, g in zip(self.weights, gradient, strict=True)]
        self.updates += 1
        return self.weights

    def report(self):
        return self.weights, self.updates, ebbtide.context().node_id


def train(server, points, seed):
    sample = random.Random(seed).sample
    slope, intercept = server.report().result()[0]
    for _ in range(STEPS):
        errors = [(slope * x + intercept - y, x) for x, y in sample(points, 16)]
        gradient = sum(e * x for e, x in errors) / 16, sum(e for e, _ in errors) / 16
        slope, intercept = server.push(gradient).result()


with ebbtide.LocalCluster(2, cpu=2) as cluster, cluster.client() as client:
    noise = random.Random(0).gauss
    points = client.put([(x, 3 * x - 1 + noise(0, 0.05)) for x in (noise() for _ in range(5000))])
    server = client.options(movable=True).actor(ParameterServer, rate=0.02)
    trainers = [client.submit(train, server, points, seed) for seed in range(TRAINERS)]

    while (report := server.report().result())[1] < STEPS // 2:
        wait(trainers, timeout=0.01)
    print(f"Draining {report[2]} after {report[1]} updates.")
    drain = client.drain(report[2]).result()
    for trainer in trainers:
        trainer.result()

    (slope, intercept), updates, node = server.report().result()
    print(f"Actors moved: {drain.moved}. Calls interrupted: {drain.interrupted}. Now on {node}.")
    print(f"y = {slope:.1f} x {intercept:+.1f}, after {updates} of {TRAINERS * STEPS} updates")
