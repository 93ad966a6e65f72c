mod cache {
    pub struct Shelf<T>(pub T);

    impl<T: Copy> Shelf<T> {
        #[inline(never)]
        pub fn lose(&self) {
            std::mem::forget(std::hint::black_box(vec![self.0; 100])); // lost
        }
    }
}

fn main() {
    let names: std::collections::HashMap<_, _> = (0..100).map(|n| (n, n.to_string())).collect();
    for _ in &names {
        cache::Shelf(7u8).lose();
    }
}
