# SPDX-License-Identifier: GPL-2.0-only
obj-y += domain.o
obj-y += extent.o
obj-y += fault.o
obj-y += hypercall.o
obj-y += patch.o
obj-y += policy.o
obj-y += view.o
