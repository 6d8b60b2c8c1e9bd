package gpuload

// A Device is a whole GPU, or one MIG slice of one. A reading that the driver does
// not give is nil, and must not be taken for zero or idle.
type Device struct {
	UUID, Name  string
	Slice       bool
	TotalBytes  int64
	FreeBytes   *int64
	Utilization *int  // Percent. A GPU with MIG has none.
	Processes   []int // Their pids on the host. Empty, and not nil, when there are none.
}

// An Inventory reads the devices' state. It is safe for concurrent use.
type Inventory struct {
	read   func() []Device
	close  func()
	absent string
}

// Devices gives what replicas can be placed on now: each GPU or, where MIG is on,
// each of its slices.
func (inv *Inventory) Devices() []Device {
	if inv.read == nil {
		return nil
	}
	return inv.read()
}

// Absent says why there can be no devices, or is empty.
func (inv *Inventory) Absent() string { return inv.absent }

// Close releases the driver.
func (inv *Inventory) Close() {
	if inv.close != nil {
		inv.close()
	}
}
