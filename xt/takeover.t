#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# One manager takes over from another, after every step. t/live/managers.t has a few of these.

use lib 't/lib';
use Test::More;
use Regent::Test::Takeover qw(killed_in suspended_in_failover suspended_in_switch);

my @FAILOVER = qw(lock freeze decide fence collect catch_up confirm promote open repoint);
my @SWITCH   = qw(prepare withdraw block catch_up promote open retire repoint);

suspended_in_failover($_, 'exits')               for @FAILOVER;
suspended_in_failover($_, 'stays')               for qw(freeze promote);
suspended_in_switch($_, 'monitor', 'comes back') for @SWITCH;
suspended_in_switch($_, 'monitor', 'moves on')   for qw(withdraw block promote);
suspended_in_switch($_, 'command', 'comes back') for qw(block promote);

killed_in(failover => $_)                     for @FAILOVER;
killed_in(switch => $_)                       for @SWITCH;
killed_in($_ => 'promote', gtid => 0)         for qw(failover switch);
killed_in($_ => 'promote', software => '8.4') for qw(failover switch);

done_testing;
