#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# host_timeout=0.5 must cause no failover under load, stalls of the server, and short losses of the network.
# MINUTES sets the length, and SOFTWARE the server.

use lib 't/lib';
use Regent::Test::Lab;
use List::Util 'max';
use Test::More;
use Time::HiRes qw(sleep time);
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util qw(end_process spawn);

use constant { STALL_SECONDS => 1.5, LOSS_SECONDS => 0.15 };

my @load;
END { local $? = $?; end_process($_) for @load }

# The rules expire in the kernel, so that the load cannot make a loss longer than it is meant to be.
sub lose_packets ($host) {
    my $milliseconds = 1000 * LOSS_SECONDS;
    return $host->run('nft', "add element inet lab lossy { eth0 timeout ${milliseconds}ms }");
}

sub make_lossy ($host) {
    return $host->run(
        'nft', join ';',
        'add set inet lab lossy { type ifname; flags timeout; }',
        'add rule inet lab in iifname @lossy drop',
        'add rule inet lab out oifname @lossy drop'
    );
}

scenario 'no false alarm, and then a true one' => sub {
    my $box = lab_cluster(
        software => $ENV{SOFTWARE} // 'mariadb',
        gtid     => 1,
        semisync => 1,
        settings => { host_timeout => 0.5, failure_timeout => 3, ping_interval => 1, lock_timeout => undef }
    );
    my ($primary, @replicas) = $box->databases;
    make_lossy($primary->host);
    my $monitor = $box->monitor;
    my $writer  = $box->writer(2, pause => 0.02);
    my $scratch = Path::Tiny->tempfile(DIR => '/var/tmp');
    my $thrash  = 'open my $f, ">", shift or die; while (1) { sysseek $f, 0, 0; syswrite $f, "x" x 2**24; $f->sync }';
    @load = map { spawn([$^X, '-MIO::Handle', '-e', $_, "$scratch"]) } '1 while 1', '1 while 1', $thrash;

    my %trouble = (
        stall => sub { $primary->freeze; sleep STALL_SECONDS; $primary->thaw },
        loss  => sub { lose_packets($primary->host) },
        both  => sub {
            my $end = time + STALL_SECONDS;
            $primary->freeze;
            sleep rand 0.8;
            lose_packets($primary->host);
            sleep max 0, $end - time;
            $primary->thaw;
        },
    );
    srand 1;
    my ($end, %count) = time + 60 * ($ENV{MINUTES} // 30);
    while (time < $end && !$box->history('failover')) {
        my $kind = (sort keys %trouble)[rand 3];
        $trouble{$kind}->();
        $count{$kind}++;
        sleep 1 + rand 2;
    }
    diag join ', ', map { "$_: $count{$_}" } sort keys %count;
    unlike $monitor->output, qr/: silent: /, 'the primary was never given up';
    diag $box->regent('check')->stdout =~ /(.*while it was watched.*)/;

    end_process($_) for splice @load;
    await_rounds($primary);
    $box->lab->cut_power($primary);
    like is_replaced($box, $primary, \@replicas, writer => $writer)->{diagnosis}{reason}, qr/nothing from its host/,
        'a power cut is still acted on';
};

done_testing;
