<domain type='xen' xmlns:xen='http://libvirt.org/schemas/domain/xen/1.0'>
  <name>build</name>
  <memory unit='GiB'>2</memory>
  <os firmware='efi'>
    <type arch='x86_64' machine='xenfv'>hvm</type>
    <loader readonly='yes' type='pflash'>/usr/share/ovmf/OVMF.fd</loader>
    <nvram>/var/lib/libvirt/xen/nvram/build.fd</nvram>
    <boot dev='hd'/>
  </os>
  <features><acpi/><apic/><pae/></features>
  <devices>
    <!-- The builds' scratch space is on this disk too. -->
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2'/>
      <source file='/srv/build.qcow2'/>
      <target dev='hda' bus='ide'/>
    </disk>
    <video><model type='cirrus' vram='8192' heads='1'/></video>
  </devices>
  <xen:commandline>
    <xen:arg value='-no-hpet'/>
  </xen:commandline>
</domain>
