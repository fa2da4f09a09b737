ports,device=leaf2,port=Ethernet7 tx_bytes=455100200i,drops=0i 1767225600000000000
ethtool,driver=mlx5_core,host=node07,interface=eth2 rx_bytes_phy=455100200u,tx_prio3_pause=12u 1767225600000000000
collectives,job=llm,op=AllReduce,host=node07 duration_us=1840.5,bytes=134217728i,rank=3i 1767225600000000000
