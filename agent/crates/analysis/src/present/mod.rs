//! Shows an analysis: as text, as a web page, or in a terminal interface.
//! Every name in it came from the wire, and is made escaped on its way out.

pub mod html;
pub mod report;
pub mod table;
mod tables;
pub mod ui;
mod waterfall;
