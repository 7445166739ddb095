mod admin;
mod crash;
mod outages;
mod reading;
mod refusals;
mod rig;
mod switching;
mod writing;
