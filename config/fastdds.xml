<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS's shared memory holds 512 KB by default, less than one image, so a publisher drops most best-effort frames.
     Name this file in FASTDDS_DEFAULT_PROFILES_FILE (FASTRTPS_DEFAULT_PROFILES_FILE on Humble and Jazzy) for the camera's driver.
     It names no network transport. ROS adds its own after this one, confined as the user has set them. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="images" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
