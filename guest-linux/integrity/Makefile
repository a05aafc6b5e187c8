# SPDX-License-Identifier: GPL-2.0-only
obj-y			+= generated.o seal.o
obj-$(CONFIG_BPF_JIT)	+= bpf.o
obj-$(CONFIG_MODULES)	+= module.o
