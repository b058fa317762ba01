"""What the tests' Convert entries name."""

import numpy as np


def add_one(array):
    array += 1
    return array


def subtract_one(array):
    return array - 1


def flip(array):
    return np.flip(array)


def first_row(array):
    return array[0]


def fail(array):
    raise ValueError("no luck")
