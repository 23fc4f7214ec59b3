"""Type aliases for NumPy arrays. Each names a dtype, and documents a shape and a unit.

A type checker compares only the dtype's kind, so aliases of one kind are interchangeable for it. Floats and integers
accept any width, because NumPy's stubs lose the width in arithmetic. In the shapes, N is a number of rows, and H and W
are an image's height and width.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    _Float: TypeAlias = np.floating[Any]
    _Int: TypeAlias = np.integer[Any]
    _Number: TypeAlias = np.floating[Any] | np.integer[Any]
else:  # NumPy's scalar types are not subscriptable before 1.22.
    _Float = np.floating
    _Int = np.integer
    _Number = np.number

FloatArray: TypeAlias = NDArray[_Float]
"""Floats of any shape. The docstring of the function gives the shape."""

IntArray: TypeAlias = NDArray[_Int]
"""Signed or unsigned integers of any shape."""

BoolArray: TypeAlias = NDArray[np.bool_]
"""Booleans of any shape."""

ByteArray: TypeAlias = NDArray[np.uint8]
"""uint8 of any shape, such as the bytes of an encoded image."""

NumericArray: TypeAlias = NDArray[_Number]
"""Floats or integers of any shape, for a function that accepts both."""

RecordArray: TypeAlias = NDArray[np.void]
"""A structured array. The docstring of the function names its dtype."""

Box: TypeAlias = FloatArray
"""(4,) float64: x, y, width and height in pixels. Pixel (0, 0) covers the square from (0, 0) to (1, 1)."""

Boxes: TypeAlias = FloatArray
"""(N, 4) float64: one `Box` in each row."""

Mask: TypeAlias = BoolArray
"""(MASK_SIZE, MASK_SIZE) bool: an object's mask, stretched over its box."""

Masks: TypeAlias = BoolArray
"""(N, MASK_SIZE, MASK_SIZE) bool: one `Mask` for each box."""

PixelMask: TypeAlias = BoolArray
"""(H, W) bool: one value for each pixel of an image."""

BgrImage: TypeAlias = ByteArray
"""(H, W, 3) uint8: blue, green and red."""

GreyImage: TypeAlias = ByteArray
"""(H, W) uint8."""

DepthImage: TypeAlias = NumericArray
"""(H, W): uint16 millimetres or float32 metres along the optical axis. Zero or a non-finite value is unknown."""

FlowField: TypeAlias = FloatArray
"""(H, W, 2) float32: each pixel's displacement in x and y, in pixels."""

Ids: TypeAlias = IntArray
"""(N,) int64: track ids or candidate ids."""

Indices: TypeAlias = IntArray
"""(N,) int64: row indices into another array."""

Scores: TypeAlias = FloatArray
"""(N,) float: one score for each row, usually from 0 to 1."""

Embeddings: TypeAlias = FloatArray
"""(N, EMBEDDING_DIM) float32: unit vectors, or zeros where the proposal method has no embedding."""

Appearances: TypeAlias = FloatArray
"""(N, APPEARANCE_DIM) float32: unit vectors that concatenate an embedding and a colour descriptor."""

Points: TypeAlias = FloatArray
"""(N, 2) float: x and y in pixels; or (N, 3) float: x, y and z in metres."""

FloatMatrix: TypeAlias = FloatArray
"""(N, M) float: one value for each pair of rows, such as an IoU or a similarity."""

AffineMatrix: TypeAlias = FloatArray
"""(2, 3) float64: an affine transform of the image plane."""

Matrix3: TypeAlias = FloatArray
"""(3, 3) float64: a camera matrix, a rotation or a homography."""

Matrix4: TypeAlias = FloatArray
"""(4, 4) float64: a rigid transform in homogeneous coordinates, with its translation in metres."""

# For an array whose dtype is unknown, as at the boundary of a library.
Array = NDArray[Any]
