/* SPDX-License-Identifier: GPL-2.0 */
/* What the stand-ins for NVIDIA's other modules call, which makes them depend on this one. */
struct device;

int nvidia_gpu_count(void);
/* Adds to the handles of the GPU at a minor, and returns its device if there is one. */
struct device *nvidia_add_handles(int minor, int count);
