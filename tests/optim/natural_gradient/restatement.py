"""Kaldi's natural gradient in float64, on explicit rows and with whole covariance matrices."""

import numpy as np


class Preconditioner:
    def __init__(self, rank, history_steps=None):
        self.rank = rank
        self.history_steps = history_steps
        self.calls = 0

    def covariance(self):
        return self.basis.T @ np.diag(self.excess) @ self.basis + self.residual * np.eye(self.basis.shape[1])

    def start(self, rows):
        self.basis = np.zeros((self.rank, rows.shape[1]))
        for row in range(self.rank):
            self.basis[row, row :: self.rank] = 1
            self.basis[row, row] = 1.1
        self.basis /= np.linalg.norm(self.basis, axis=1, keepdims=True)
        self.excess = np.full(self.rank, 1e-10)
        self.residual = 1e-10
        for _ in range(3 if len(rows) > self.rank else 1):
            self.update(rows)

    def update(self, rows):
        count, columns = rows.shape
        weight = 1 / self.history_steps if self.history_steps else min(0.9, 1 - np.exp(-count / 2000))
        target = weight * rows.T @ rows / count + (1 - weight) * self.covariance()
        _, values, self.basis = np.linalg.svd(self.basis @ target, full_matrices=False)
        values = np.maximum(values, (1 - weight) * self.residual)
        residual = (np.trace(target) - values.sum()) / (columns - self.rank)
        floor = max(1e-10, 5e-4 * values.max())
        self.excess = np.maximum(values - residual, floor)
        self.residual = max(residual, floor)

    def __call__(self, rows):
        """Return the damped rows, and the factor that restores their norm."""
        columns = rows.shape[1]
        if columns == 1:
            return rows, 1.0
        if self.calls == 0:
            self.start(rows)
        smoothing = 4 * np.trace(self.covariance()) / columns
        damped = rows @ np.linalg.inv(self.covariance() + smoothing * np.eye(columns)) * (self.residual + smoothing)
        if self.calls <= 10 or (self.calls - 10) % 4 == 0:
            self.update(rows)
        self.calls += 1
        return damped, np.linalg.norm(rows) / np.linalg.norm(damped)


class ByFrames:
    def __init__(self, rank_in, rank_out):
        self.inputs = Preconditioner(rank_in)
        self.outputs = Preconditioner(rank_out)

    def __call__(self, inputs, derivatives):
        inputs, input_gain = self.inputs(inputs)
        derivatives, output_gain = self.outputs(derivatives)
        return input_gain * output_gain * derivatives.T @ inputs


class ByGradient:
    def __init__(self, rank_in, rank_out):
        self.inputs = Preconditioner(rank_in, history_steps=4)
        self.outputs = Preconditioner(rank_out, history_steps=4)

    def __call__(self, gradient):
        damped, input_gain = self.inputs(gradient)
        damped, output_gain = self.outputs(damped.T)
        return input_gain * output_gain * damped.T
