mod admin;
mod crash;
mod reading;
mod refusals;
mod rig;
mod switching;
mod writing;
