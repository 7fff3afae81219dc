package Regent::Node::Prefetch::Gauge;

use v5.26;
use warnings;
use experimental 'signatures';

# Tells whether the server's disk is slow enough for reading ahead to pay. On a fast one it only takes the CPU that
# the applier needs.
#
# The server does not time its reads, but the mean number that are pending, divided by their rate, is how long each takes.

use List::Util 'sum0';
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime);

use constant { SAMPLES => 6, SLOW_READ_SECONDS => 0.0004, FEWEST_READS => 20 };

sub new ($class, $is_slow) { return bless { is_slow => $is_slow, samples => [] }, $class }

sub is_slow ($self) { return $self->{is_slow} }

sub measure ($self, $server) {
    my @rows =
        $server->rows(q{SHOW GLOBAL STATUS WHERE Variable_name IN ('Innodb_data_reads', 'Innodb_data_pending_reads')});
    my %value = map { $_->{Variable_name} => $_->{Value} } @rows;
    return $self->add(
        time    => clock_gettime(CLOCK_MONOTONIC),
        reads   => $value{Innodb_data_reads},
        pending => $value{Innodb_data_pending_reads}
    );
}

sub add ($self, %sample) {
    my $samples = $self->{samples};
    push @$samples, \%sample;
    return if @$samples < SAMPLES;
    my ($reads, $seconds) = map { $samples->[-1]{$_} - $samples->[0]{$_} } qw(reads time);
    my $pending = sum0(map { $_->{pending} } @$samples) / @$samples;
    $self->{samples} = [];
    return $self->{is_slow} = $reads >= FEWEST_READS && $pending * $seconds / $reads >= SLOW_READ_SECONDS;
}

1;
