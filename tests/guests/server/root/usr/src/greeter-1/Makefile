obj-m := greeter.o
