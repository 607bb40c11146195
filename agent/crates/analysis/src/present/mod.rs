//! Shows an analysis: as text, as a web page, or in a terminal interface.
//! Every name in it came from the wire, and is made escaped on its way out.

pub mod charts;
pub mod html;
pub mod markup;
pub mod report;
pub mod table;
pub mod tables;
pub mod ui;
pub mod waterfall;
