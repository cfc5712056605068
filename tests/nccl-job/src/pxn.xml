<system version="1">
  <!-- Two GPUs that NVLink joins, each beside a NIC of its own. -->
  <cpu numaid="0" arch="x86_64" vendor="AuthenticAMD" familyid="175" modelid="1">
    <pci busid="0000:e0:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:f0:00.0" class="0x030200" link_speed="16 GT/s" link_width="16">
        <gpu dev="0" sm="80" gdr="1">
          <nvlink target="0000:f1:00.0" count="12" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:d0:00.0" class="0x020700" link_speed="16 GT/s" link_width="16"/>
    </pci>
    <pci busid="0000:e1:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:f1:00.0" class="0x030200" link_speed="16 GT/s" link_width="16">
        <gpu dev="1" sm="80" gdr="1">
          <nvlink target="0000:f0:00.0" count="12" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:d1:00.0" class="0x020700" link_speed="16 GT/s" link_width="16"/>
    </pci>
  </cpu>
</system>
