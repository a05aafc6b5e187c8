<domain type="xen">
    <!-- Written for these tests, in the form in which Qubes describes an AppVM to libvirt. -->
    <name>personal</name>
    <memory unit="MiB">4000</memory>
    <currentMemory unit="MiB">400</currentMemory>
    <vcpu placement="static">2</vcpu>
    <cpu mode='host-passthrough'>
        <feature name='vmx' policy='disable'/>
        <feature name='svm' policy='disable'/>
    </cpu>
    <os>
        <type arch="x86_64" machine="xenpvh">xenpvh</type>
        <kernel>/var/lib/qubes/vm-kernels/6.6/vmlinuz</kernel>
        <initrd>/var/lib/qubes/vm-kernels/6.6/initramfs</initrd>
        <cmdline>root=/dev/mapper/dmroot ro nomodeset console=hvc0 plymouth.enable=0 xen_scrub_pages=0</cmdline>
    </os>
    <on_poweroff>destroy</on_poweroff>
    <on_reboot>destroy</on_reboot>
    <on_crash>destroy</on_crash>
    <devices>
        <disk type="block" device="disk">
            <driver name="phy" />
            <source dev="/dev/qubes_dom0/vm-personal-root-snap" />
            <target dev="xvda" />
        </disk>
        <disk type="block" device="disk">
            <driver name="phy" />
            <source dev="/var/lib/qubes/vm-kernels/6.6/modules.img" />
            <target dev="xvdd" />
            <readonly />
        </disk>
        <interface type="ethernet">
            <mac address="00:16:3e:5e:6c:00" />
            <script path="vif-route-qubes" />
            <backenddomain name="sys-firewall" />
        </interface>
        <console type="pty">
            <target type="xen" port="0"/>
        </console>
    </devices>
</domain>
