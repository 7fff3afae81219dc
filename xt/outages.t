#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Power cuts of the primary, and of the whole site, one after another on the same cluster. Needs root.
# CUTS=30, BLACKOUTS=20 and SEED=1 are the defaults.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test::Case;
use Regent::Test::Outage qw(black_out cut_primary powered_cluster);

sub spread (@seconds) {
    my @sorted = sort { $a <=> $b } @seconds;
    return sprintf '%.1f s (%.1f to %.1f)', @sorted[$#sorted / 2, 0, -1];
}

for my $software ('mariadb', '8.4') {
    scenario "$software: cuts of the primary" => sub {
        my ($box,     $monitor) = powered_cluster(software => $software);
        my ($rewinds, @seconds) = (0);
        for my $number (1 .. $ENV{CUTS} // 30) {

            # An acker's recovery drops what waited for an acknowledgement, so every other boot is as a source.
            my %boot = $software eq 'mariadb' && $number % 2 ? (rpl_semi_sync_slave_enabled => 0) : ();
            my ($seconds, $was_rewound) = cut_primary($box, %boot);
            push @seconds, $seconds;
            $rewinds += $was_rewound;
        }
        note @seconds . " cuts, $rewinds rewinds; from boot to full strength: " . spread(@seconds);
    };

    scenario "$software: blackouts" => sub {
        my ($box, $monitor) = powered_cluster(software => $software);
        my @seconds;
        for my $number (1 .. $ENV{BLACKOUTS} // 20) {
            srand(($ENV{SEED} // 1) + $number);
            my ($seconds, $restarted) = black_out($box, $number % 2 ? $monitor : ());
            $monitor = $restarted // $monitor;
            push @seconds, $seconds;
        }
        note @seconds
            . ' blackouts, '
            . $box->history('failover')
            . ' failovers; from the last boot to full strength: '
            . spread(@seconds);
    };
}

done_testing;
