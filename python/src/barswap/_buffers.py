"""The address of any buffer, since ctypes gives only a writable one's."""

import ctypes
from ctypes import POINTER, c_int, c_ssize_t, c_void_p, py_object


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("format", c_void_p),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("suboffsets", c_void_p),
        ("internal", c_void_p),
    )


_PYBUF_SIMPLE = 0
_get = ctypes.PYFUNCTYPE(c_int, py_object, POINTER(_PyBuffer), c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, POINTER(_PyBuffer))(("PyBuffer_Release", ctypes.pythonapi))


def address_of(view: memoryview) -> int | None:
    """Returns an address that is valid while `view` is, since a view pins its owner's memory."""
    buffer = _PyBuffer()
    try:
        _get(view, buffer, _PYBUF_SIMPLE)
        address: int | None = buffer.buf
        return address
    finally:
        _release(buffer)
