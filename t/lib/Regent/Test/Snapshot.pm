package Regent::Test::Snapshot;

use v5.26;
use warnings;
use experimental 'signatures';

# Snapshots as plain data, for the tests of pure decisions.

use Exporter 'import';
use List::Util 'pairs';
use Regent::Config::Parameters 'defaults';
use Storable 'dclone';

our @EXPORT_OK = qw(at down snapshot strict_semisync);

sub at ($pos, $file = 1) { return { file => sprintf('bin.%06d', $file), pos => $pos } }

sub strict_semisync (%more) {
    return {
        available   => 1,
        enabled     => 1,
        active      => 1,
        waits_alone => 1,
        timeout     => 2**32,
        wait_point  => 'AFTER_SYNC',
        acks        => 1,
        clients     => 2,
        strangers   => 0,
        %more
    };
}

# A dead primary P and replicas A and B. %changes maps a path, such as 'A.channel.delay', to a value.
sub snapshot (@changes) {
    my $replica = sub ($id) {
        +{
            id               => $id,
            state            => 'up',
            locked           => 1,
            helper           => 1,
            log_bin          => 1,
            read_only        => 1,
            candidate_master => 0,
            started_at       => 1,
            flavor           => 'mysql',
            release          => 80_033,
            version          => '8.0.33',
            uuid             => lc($id) x 36,
            gtids            => '',
            semisync         => { available => 1 },
            other_channels   => [],
            channel          => {
                filters  => '',
                source   => 'P',
                receiver => 'connecting',
                applier  => 'running',
                received => at(100),
                executed => at(100)
            }
        };
    };
    my %part = (
        P        => { id => 'P', state => 'down', error => 'gone' },
        A        => $replica->('A'),
        B        => $replica->('B'),
        watched  => 'P',
        settings => { defaults()->%*, failure_timeout => 3 },
        memory   => { samples                         => [] }
    );
    for my $change (pairs @changes) {
        my $place = \\%part;
        $place  = \$$place->{$_} for split /\./, $change->key;
        $$place = dclone([$change->value])->[0];
    }
    return { time => 1000, servers => [@part{qw(P A B)}], %part{qw(settings memory watched)} };
}

sub down ($id) { return ("$id.state" => 'down', "$id.error" => 'gone', "$id.locked" => 0, "$id.channel" => undef) }

1;
