// SPDX-License-Identifier: GPL-2.0
#include <linux/module.h>

static int greet(char *buffer, const struct kernel_param *parameter)
{
	return sprintf(buffer, "hello\n");
}

static const struct kernel_param_ops greeting_ops = { .get = greet };
module_param_cb(greeting, &greeting_ops, NULL, 0400);

MODULE_DESCRIPTION("A module for DKMS to build");
MODULE_LICENSE("GPL");
