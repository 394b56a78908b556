use batchloom_capturer::{
    CreateError,
    hidden::{HiddenCapturer, HiddenError, Span, Tap, hook},
};

fn span(tokens: usize, wanted_tokens: usize) -> Span {
    Span { tokens, wanted_tokens }
}

#[test]
fn layers_must_ascend_within_the_model() {
    let new = |layers| HiddenCapturer::<f32>::new(layers, 4, 2).map(|made| made.is_some());
    assert_eq!(new(&[]), Ok(false));
    assert_eq!(new(&[0, 3]), Ok(true));
    assert_eq!(new(&[3, 0]), Err(CreateError::BadLayer { layer: 0, layers: 4 }));
    assert_eq!(new(&[4]), Err(CreateError::BadLayer { layer: 4, layers: 4 }));
    assert_eq!([Tap::Input(0), Tap::Input(3)].map(|tap| tap.to_string()), ["embed", "3"]);
}

#[test]
fn only_the_chosen_layers_and_the_final_state_are_wanted() {
    let capturer = HiddenCapturer::<f32>::new(&[2], 4, 2).unwrap().unwrap();
    let taps = [Tap::Input(0), Tap::Input(2), Tap::Final];
    assert_eq!(taps.map(|tap| capturer.wants(tap)), [false, true, true]);
}

#[test]
fn offsets_advance_by_computed_tokens_whether_or_not_a_request_asked() {
    let mut capturer = HiddenCapturer::new(&[0], 4, 2).unwrap().unwrap();
    for (tap, first) in [(Tap::Input(0), 0), (Tap::Input(1), 50), (Tap::Final, 100)] {
        let states = Vec::from_iter(first..first + 16);
        assert_eq!(hook(Some(&mut capturer), tap, &states), &states);
    }
    // One did not ask, one prefills, one has two of three drafts rejected; a row of padding follows.
    let slices = capturer.slice(&[span(2, 0), span(2, 2), span(3, 1)]).unwrap();
    assert_eq!(slices[0], []);
    assert_eq!(
        slices[1],
        [(Tap::Input(0), vec![4, 5, 6, 7]), (Tap::Final, vec![104, 105, 106, 107])]
    );
    assert_eq!(slices[2], [(Tap::Input(0), vec![8, 9]), (Tap::Final, vec![108, 109])]);
    assert_eq!(capturer.slice(&[span(1, 1)]), Err(HiddenError::NotCaptured(Tap::Input(0))));
}

#[test]
fn a_lone_request_gets_its_whole_prefill_and_a_refusal_consumes_nothing() {
    let mut capturer = HiddenCapturer::new(&[2], 4, 1).unwrap().unwrap();
    hook(Some(&mut capturer), Tap::Input(2), [1, 2, 3]);
    assert!(matches!(capturer.slice(&[span(4, 4)]), Err(HiddenError::BadLength { .. })));
    assert_eq!(capturer.slice(&[span(2, 3)]), Err(HiddenError::BadSpan(0)));
    assert_eq!(capturer.slice(&[span(3, 3)]).unwrap(), [[(Tap::Input(2), vec![1, 2, 3])]]);
}
