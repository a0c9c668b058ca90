"""Kernels that choose among discrete motions. `flow_variational` defines the layout of a motion field."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uintp  # an unsigned index needs no test for negative values, which would prevent vectorization

from spikeline.stages.kernels.cpu.flow_variational import ONE, ZERO, float_kernel

TILE_SIZE, WINDOW_SIZE = 16, 32  # a tile is labeled from the costs in the window around it
MAX_MODE_COUNT = 4  # the labels of a tile that come from the motion field
MAX_LABEL_COUNT = MAX_MODE_COUNT + 1  # one more comes from the prior
SAMPLE_RADIUS, SAMPLE_SPACING = 3, 6  # the grid of candidate motions around a tile's center; the spacing is in pixels
NO_MATCH = np.float32(2)  # marks a pixel whose flows all end outside the frame; matching costs are from 0 to 1


class SelectionSettings(NamedTuple):
    """The constants of `select_motions`. Costs are for one pixel, and distances are in pixels."""

    has_prior_label: bool  # whether the prior's velocity at the center of a tile is one of its labels
    merge_distance: np.float32  # velocities that are closer than this have the same label
    outside_cost: np.float32  # the matching cost where the flows end outside the frame
    change_cost: np.float32  # of a change of label
    prior_cost: np.float32  # of a velocity that is far from the prior
    prior_radius: np.float32  # the distance from the prior that has half of that cost
    row_scale: np.float32  # the factor of the penalties along the rows, where each cost already includes its column


@float_kernel
def select_motions(
    images: np.ndarray,
    tolerance: np.ndarray,
    penalties: np.ndarray,
    motion: np.ndarray,
    motion_costs: np.ndarray,
    prior: np.ndarray,
    settings: SelectionSettings,
) -> np.ndarray:
    """Give each pixel the motion of its surroundings that matches best, which moves boundaries to the image's edges.

    Each tile has a few labels: the most frequent motions near it, and optionally the prior. The labeling
    minimizes the costs plus a Potts penalty, by dynamic programming along the columns and then along the rows.

    Args:
        images: (image, y, x): the current image, the previous one, and optionally the next one.
        tolerance: (y, x): the squared difference that has a cost of 0.5.
        penalties: (2, y, x): the cost of a label change between a pixel and its right and lower neighbors.
        motion: The motion field, (4, y, x).
        motion_costs: (y, x): the matching costs of `motion`.
        prior: (2, y, x): a velocity field, which decides where the images cannot.
        settings: The constants of the energy.

    Returns:
        The new motion field. A pixel whose label does not change keeps its motion.
    """
    _, height, width = images.shape
    result, squared_distance = motion.copy(), settings.merge_distance * settings.merge_distance
    row_count, column_count = min(WINDOW_SIZE, height), min(WINDOW_SIZE, width)
    labels = np.empty((MAX_LABEL_COUNT, 4), np.float32)
    costs = np.empty((row_count, MAX_LABEL_COUNT, column_count), np.float32)
    row_costs = np.zeros((column_count, MAX_LABEL_COUNT, min(TILE_SIZE, height)), np.float32)
    totals, row_totals = np.empty_like(costs), np.empty_like(row_costs)
    column_penalties = np.empty((row_count, column_count), np.float32)
    row_penalties = np.zeros((column_count, row_costs.shape[2]), np.float32)
    margin = (WINDOW_SIZE - TILE_SIZE) // 2
    for tile_y in range(0, height, TILE_SIZE):
        for tile_x in range(0, width, TILE_SIZE):
            center_y, center_x = tile_y + TILE_SIZE // 2, tile_x + TILE_SIZE // 2
            label_count = _find_labels(
                motion, prior, settings.has_prior_label, center_y, center_x, squared_distance, labels
            )
            if label_count == 1:
                continue
            top = min(max(tile_y - margin, 0), height - row_count)
            left = min(max(tile_x - margin, 0), width - column_count)
            for label in range(label_count):
                _compute_matching_costs(images, tolerance, labels, label, top, left, costs)
                _add_priors(motion, motion_costs, prior, labels, label, top, left, settings, costs)
            for y in range(row_count):
                for x in range(column_count):
                    column_penalties[y, x] = penalties[1, uintp(top + y), uintp(left + x)]
            _aggregate_costs(costs, column_penalties, label_count, totals)
            tile_height = min(TILE_SIZE, height - tile_y)
            for y in range(tile_height):
                for x in range(column_count):
                    row_penalties[x, y] = settings.row_scale * penalties[0, uintp(tile_y + y), uintp(left + x)]
                for label in range(label_count):
                    for x in range(column_count):
                        row_costs[x, label, y] = totals[uintp(tile_y - top + y), label, x]
            _aggregate_costs(row_costs, row_penalties, label_count, row_totals)
            for x in range(min(TILE_SIZE, width - tile_x)):
                column, window_x = uintp(tile_x + x), uintp(tile_x - left + x)
                for y in range(tile_height):
                    best, best_cost, row = uintp(0), row_totals[window_x, 0, y], uintp(tile_y + y)
                    for label in range(1, label_count):
                        cost = row_totals[window_x, uintp(label), y]
                        if cost < best_cost:
                            best, best_cost = uintp(label), cost
                    dx, dy = motion[0, row, column] - labels[best, 0], motion[1, row, column] - labels[best, 1]
                    if dx * dx + dy * dy >= squared_distance:
                        for component in range(4):
                            result[component, row, column] = labels[best, component]
    return result


@float_kernel
def _find_labels(
    motion: np.ndarray,
    prior: np.ndarray,
    has_prior_label: bool,
    y: int,
    x: int,
    squared_distance: np.float32,
    labels: np.ndarray,
) -> int:
    """Write the distinct candidate motions around pixel (`y`, `x`) to `labels`, (label, 4), and return their count."""
    _, height, width = motion.shape
    side = 2 * SAMPLE_RADIUS + 1
    sample_count = side * side
    samples = np.empty((4, sample_count), np.float32)
    for index in range(sample_count):
        row = min(max(y + (index // side - SAMPLE_RADIUS) * SAMPLE_SPACING, 0), height - 1)
        column = min(max(x + (index % side - SAMPLE_RADIUS) * SAMPLE_SPACING, 0), width - 1)
        for component in range(4):
            samples[component, index] = motion[component, row, column]
    # Each sample's density is a sum of parabolic kernels, which peaks at the center of a cluster.
    sample_x, sample_y, densities = samples[0], samples[1], np.zeros(sample_count, np.float32)
    for other in range(sample_count):
        other_x, other_y = sample_x[other], sample_y[other]
        for index in range(sample_count):
            dx, dy = sample_x[index] - other_x, sample_y[index] - other_y
            densities[index] += max(ZERO, squared_distance - dx * dx - dy * dy)
    label_count = 0
    for label in range(MAX_MODE_COUNT):
        best = 0
        for index in range(sample_count):
            if densities[index] > densities[best]:
                best = index
        if densities[best] == 0:
            break
        label_count += 1
        for component in range(4):
            labels[label, component] = samples[component, best]
        for index in range(sample_count):
            dx, dy = sample_x[index] - labels[label, 0], sample_y[index] - labels[label, 1]
            if dx * dx + dy * dy < squared_distance:
                densities[index] = 0
    if has_prior_label:
        row, column = min(y, height - 1), min(x, width - 1)
        velocity_x, velocity_y, is_distinct = prior[0, row, column], prior[1, row, column], True
        for label in range(label_count):
            dx, dy = velocity_x - labels[label, 0], velocity_y - labels[label, 1]
            is_distinct &= dx * dx + dy * dy >= squared_distance
        if is_distinct:
            labels[label_count, 0], labels[label_count, 1] = velocity_x, velocity_y
            labels[label_count, 2], labels[label_count, 3] = 0, 0
            label_count += 1
    return label_count


@float_kernel
def _compute_matching_costs(
    images: np.ndarray, tolerance: np.ndarray, labels: np.ndarray, label: int, top: int, left: int, costs: np.ndarray
) -> None:
    """Write the costs of one label in the window at (`top`, `left`) to `costs[:, label]`, or `NO_MATCH`.

    A pixel has the lower of its costs in the previous and the next image, because an occlusion rarely affects both.
    """
    image_count, height, width = images.shape
    row_count, _, column_count = costs.shape
    plane = uintp(label)
    for y in range(row_count):
        for x in range(column_count):
            costs[y, plane, x] = NO_MATCH
    for index in range(1, image_count):
        sign, image = np.float32(3 - 2 * index), uintp(index)
        flow_x, flow_y = labels[label, 2] + sign * labels[label, 0], labels[label, 3] + sign * labels[label, 1]
        shift_x, shift_y = int(np.floor(flow_x)), int(np.floor(flow_y))
        fraction_x, fraction_y = flow_x - np.float32(shift_x), flow_y - np.float32(shift_y)
        start, stop = max(left, -shift_x), min(left + column_count, width - 1 - shift_x)
        for y in range(max(top, -shift_y), min(top + row_count, height - 1 - shift_y)):
            row, upper_row, lower_row = uintp(y), uintp(y + shift_y), uintp(y + shift_y + 1)
            for x in range(stop - start):
                column, first, second = uintp(start + x), uintp(start + shift_x + x), uintp(start + shift_x + x + 1)
                upper, lower = images[image, upper_row, first], images[image, lower_row, first]
                upper += fraction_x * (images[image, upper_row, second] - upper)
                lower += fraction_x * (images[image, lower_row, second] - lower)
                difference = upper + fraction_y * (lower - upper) - images[0, row, column]
                error, element = difference * difference, (uintp(y - top), plane, uintp(start - left + x))
                costs[element] = min(costs[element], error / (error + tolerance[row, column]))


@float_kernel
def _add_priors(
    motion: np.ndarray,
    motion_costs: np.ndarray,
    prior: np.ndarray,
    labels: np.ndarray,
    label: int,
    top: int,
    left: int,
    settings: SelectionSettings,
    costs: np.ndarray,
) -> None:
    """Complete `costs[:, label]`. A pixel that already has this label is given the cost of its own motion."""
    label_x, label_y, plane = labels[label, 0], labels[label, 1], uintp(label)
    squared_distance, prior_radius = settings.merge_distance * settings.merge_distance, settings.prior_radius
    for y in range(costs.shape[0]):
        row = uintp(top + y)
        for x in range(costs.shape[2]):
            column, cost = uintp(left + x), costs[y, plane, x]
            cost = (settings.outside_cost if cost == NO_MATCH else cost) + settings.change_cost
            dx, dy, own_cost = (
                motion[0, row, column] - label_x,
                motion[1, row, column] - label_y,
                motion_costs[row, column],
            )
            cost = own_cost if dx * dx + dy * dy < squared_distance else cost
            dx, dy = prior[0, row, column] - label_x, prior[1, row, column] - label_y
            deviation = dx * dx + dy * dy
            costs[y, plane, x] = cost + settings.prior_cost * deviation / (deviation + prior_radius * prior_radius)


@float_kernel
def _aggregate_costs(costs: np.ndarray, penalties: np.ndarray, label_count: int, totals: np.ndarray) -> None:
    """Write to `totals` the lowest energy of each chain along axis 0, given the label of one of its elements.

    `costs` and `totals` have shape (element, label, chain). `penalties[element, chain]` is the cost of a label change
    between that element and the next.
    """
    length, _, chain_count = costs.shape
    messages, minima = np.empty((label_count, chain_count), np.float32), np.empty(chain_count, np.float32)
    for is_reversed in range(2):
        messages.fill(0)
        for step in range(length):
            element = uintp(length - 1 - step if is_reversed else step)
            link = uintp(max(length - 2 - step, 0) if is_reversed else step)
            for chain in range(chain_count):
                minima[chain] = np.inf
            for label in range(label_count):
                for chain in range(chain_count):
                    energy = costs[element, label, chain] + messages[label, chain]
                    total = totals[element, label, chain] + messages[label, chain]
                    totals[element, label, chain] = total if is_reversed else energy
                    messages[label, chain], minima[chain] = energy, min(minima[chain], energy)
            for label in range(label_count):
                for chain in range(chain_count):
                    messages[label, chain] = min(messages[label, chain] - minima[chain], penalties[link, chain])


@float_kernel
def aggregate_differences(differences: np.ndarray, penalties: np.ndarray, second_pass_scale: np.float32) -> np.ndarray:
    """Solve the labeling of `select_motions` for two labels, in the whole frame at once.

    Args:
        differences: (y, x): the cost of the second label minus that of the first.
        penalties: (2, y, x): the cost of a label change between a pixel and its right and lower neighbors.
        second_pass_scale: The factor of `penalties` along the rows.

    Returns:
        (y, x): the aggregated differences, which are negative where the second label is better.
    """
    columns = _aggregate_columns(differences, penalties[1], ONE)
    return _aggregate_columns(columns.T.copy(), penalties[0].T.copy(), second_pass_scale).T


@float_kernel
def _aggregate_columns(differences: np.ndarray, penalties: np.ndarray, scale: np.float32) -> np.ndarray:
    height, width = differences.shape
    totals, messages = differences.copy(), np.empty(width, np.float32)
    for is_reversed in range(2):
        messages.fill(0)
        for link in range(height - 1):
            y = height - 2 - link if is_reversed else link
            source, destination, limits = differences[y + is_reversed], totals[y + 1 - is_reversed], penalties[y]
            for x in range(width):
                messages[x] = min(max(messages[x] + source[x], -scale * limits[x]), scale * limits[x])
                destination[x] += messages[x]
    return totals
