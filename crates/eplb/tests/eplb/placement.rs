use batchloom_eplb::{Expert, Gpu, Layout, LayoutDiff, Load, Placement, Slot, Topology};

use crate::support::{balance, load, placement, topology};

#[test]
fn the_maps_agree() {
    let placement = placement(&topology(4, 2, 1), 3, &[&[0, 1, 2, 0]]);
    let map = &placement.layers()[0];
    assert_eq!(map.replicas(Expert(0)), [Slot(0), Slot(3)]);
    assert_eq!(map.replicas(Expert(2)), [Slot(2)]);
    assert_eq!(map.gpu_loads(&[6.0, 2.0, 4.0]), [5.0, 7.0]);
    assert_eq!(
        [0, u32::MAX / 2, u32::MAX].map(|r| map.dispatch(Expert(0), r)),
        [0, 0, 3].map(Slot)
    );
}

#[test]
fn dense_layers_count_in_no_figure() {
    let placement = Placement::trivial(&topology(2, 2, 1), 2, 2).unwrap();
    assert_eq!(balance(&placement, &load(&[&[0.0, 0.0], &[4.0, 0.0]])), 0.5);
    assert_eq!(placement.balancedness(&load(&[&[0.0; 2], &[0.0; 2]])).unwrap(), None);
}

#[test]
fn only_what_a_gpu_lacks_is_a_move() {
    let topology = topology(4, 2, 1);
    let old = placement(&topology, 3, &[&[0, 1, 2, 0]]);
    assert_eq!(placement(&topology, 3, &[&[1, 0, 0, 2]]).moves_from(&old), 0);
    assert_eq!(placement(&topology, 3, &[&[2, 2, 1, 0]]).moves_from(&old), 2);
}

#[test]
fn refusals_name_the_cause() {
    let four = topology(4, 2, 1);
    let place = |topology: &Topology, row: &[u32]| {
        Placement::new(topology, 3, [row.iter().map(|&id| Expert(id))]).unwrap_err()
    };
    let lame = topology(6, 2, 1).with_dead([Gpu(1)]).unwrap();
    let refusals = [
        (Topology::new(5, 2, 1).unwrap_err(), "5 slots cannot be shared equally among 2 GPUs"),
        (Topology::new(4, 0, 1).unwrap_err(), "number of GPUs must be at least 1"),
        (Topology::new(usize::MAX, 1, 1).unwrap_err(), "over the limit"),
        (topology(4, 2, 2).with_groups(3).unwrap_err(), "3 expert groups cannot be shared"),
        (four.clone().with_dead([Gpu(2)]).unwrap_err(), "no GPU 2"),
        (lame.check_fit(4).unwrap_err(), "4 experts do not fit in 3 slots"),
        (place(&four, &[0, 1, 2]), "layer 0 has 3 slots, but 4"),
        (place(&four, &[0, 1, 2, 3]), "slot 3: there is no expert 3"),
        (place(&lame, &[0, 1, 1, 2, 2, 2]), "expert 2 has no slot on a live GPU"),
        (Load::new([[1.0, -1.0]]).unwrap_err(), "expert 1: the count -1"),
        (Load::new([[f64::NAN]]).unwrap_err(), "not finite"),
        (Load::new([[f64::MAX; 2]]).unwrap_err(), "too large"),
        (Load::new([vec![1.0], vec![]]).unwrap_err(), "layer 1 has 0 counts"),
        (Load::new([[0.0; 0]]).unwrap_err(), "number of experts"),
    ];
    for (error, cause) in refusals {
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn layouts_print_as_sglang_logs_them() {
    let old = placement(&topology(4, 2, 1), 3, &[&[0, 1, 2, 0]]);
    let new = placement(&topology(4, 2, 1), 3, &[&[0, 2, 1, 0]]);
    let wide = Placement::trivial(&topology(6, 2, 1), 1, 3).unwrap();
    assert_eq!(
        Layout(&old).to_string(),
        "physical_to_logical_map num_layers=1 num_physical_experts=4 ep_size=2\nlayer=0: ep0=[0,1] ep1=[2,0]"
    );
    assert_eq!(
        LayoutDiff(&old, &new).to_string(),
        "changed_physical_slots=2/4\nlayer=0: changed=2/4"
    );
    assert_eq!(LayoutDiff(&old, &old).to_string(), "changed_physical_slots=0/4\nchanged_layers=[]");
    assert_eq!(
        LayoutDiff(&old, &wide).to_string(),
        "shape_changed old_shape=(1, 4) new_shape=(1, 6)"
    );
}
