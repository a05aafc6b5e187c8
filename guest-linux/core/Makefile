# SPDX-License-Identifier: GPL-2.0-only
obj-y				+= note.o require.o
obj-$(CONFIG_XEN)		+= report.o
obj-$(CONFIG_XENVEIL_ADELIE)	+= adelie/
obj-$(CONFIG_XENVEIL_DIVERSITY)	+= diversity/
obj-$(CONFIG_XENVEIL_FGKASLR)	+= fgkaslr/
obj-$(CONFIG_XENVEIL_FLARE)	+= flare/
obj-$(CONFIG_XENVEIL_INTEGRITY)	+= integrity/
obj-$(CONFIG_XENVEIL_KHIDE)	+= khide/
obj-$(CONFIG_XENVEIL_LAZARUS)	+= lazarus/
