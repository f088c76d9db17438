<nvidia_smi_log>
  <driver_version>550.163.01</driver_version>
  <cuda_version>12.4</cuda_version>
  <gpu id="00000000:1A:00.0">
    <product_name>NVIDIA A100-SXM4-40GB</product_name>
    <product_brand>NVIDIA</product_brand>
    <uuid>GPU-first</uuid>
    <minor_number>1</minor_number>
    <fb_memory_usage><total>40960 MiB</total><reserved>518 MiB</reserved></fb_memory_usage>
    <mig_mode><current_mig>Enabled</current_mig></mig_mode>
    <mig_devices>
      <mig_device>
        <gpu_instance_id>1</gpu_instance_id><compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>42</multiprocessor_count><copy_engine_count>3</copy_engine_count></shared></device_attributes>
        <fb_memory_usage><total>19968 MiB</total><used>31 MiB</used></fb_memory_usage>
      </mig_device>
      <mig_device>
        <gpu_instance_id>2</gpu_instance_id><compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>42</multiprocessor_count><copy_engine_count>3</copy_engine_count></shared></device_attributes>
        <fb_memory_usage><total>19968 MiB</total><used>32 MiB</used></fb_memory_usage>
      </mig_device>
    </mig_devices>
  </gpu>
  <gpu id="00000000:3B:00.0">
    <product_name>Tesla T4</product_name>
    <product_brand>NVIDIA</product_brand>
    <uuid>GPU-22222222-2222-2222-2222-222222222222</uuid>
    <minor_number>0</minor_number>
    <fb_memory_usage><total>15360 MiB</total><reserved>448 MiB</reserved></fb_memory_usage>
  </gpu>
</nvidia_smi_log>
