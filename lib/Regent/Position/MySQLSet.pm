package Regent::Position::MySQLSet;

use v5.26;
use warnings;
use experimental 'signatures';

# A MySQL GTID set: for each origin (a UUID, or UUID:tag) a sorted list of disjoint [first, last] ranges.

use List::Util qw(max sum0);
use Regent::Util::Error 'fail';

sub parse ($class, $text) {
    my %ranges;
    for my $member (grep { length } split /,/, lc($text // '') =~ s/\s+|\\n//gr) {
        my ($uuid, @parts) = split /:/, $member;
        fail(corrupt => "'$member' is not a GTID set") if $uuid !~ /\A[0-9a-f-]{36}\z/ || !@parts;
        my $origin = $uuid;
        for my $part (@parts) {
            if    ($part =~ /\A(\d+)(?:-(\d+))?\z/a) { push $ranges{$origin}->@*, [0 + $1, 0 + ($2 // $1)] }
            elsif ($part =~ /\A[a-z_]\w*\z/a)        { $origin = "$uuid:$part" }
            else                                     { fail(corrupt => "'$member' is not a GTID set") }
        }
    }
    return bless { map { $_ => _merged($ranges{$_}->@*) } keys %ranges }, $class;
}

sub text ($self) {
    return join ',', map {
        join ':', $_,
            map { _range_text(@$_) }
            $self->{$_}->@*
    } sort keys %$self;
}

sub is_empty ($self)         { return !%$self }
sub contains ($self, $other) { return $other->minus($self)->is_empty }

sub count ($self) {
    return sum0 map { $_->[1] - $_->[0] + 1 } map { @$_ } values %$self;
}

sub members ($self) {
    return map {
        my $origin = $_;
        map { "$origin:$_" } map { $_->[0] .. $_->[1] } $self->{$origin}->@*
    } sort keys %$self;
}

sub minus ($self, $other) {
    my %rest;
    for my $origin (keys %$self) {
        my @ranges = $self->{$origin}->@*;
        for my $cut (($other->{$origin} // [])->@*) {
            @ranges = map { _without($_, $cut) } @ranges;
        }
        $rest{$origin} = \@ranges if @ranges;
    }
    return bless \%rest, ref $self;
}

sub lead_over ($self, $other) { return $self->minus($other)->count }

# The transactions that were first committed on the given server.
sub written_by ($self, $server) {
    my $uuid = $server->{uuid} // return bless {}, ref $self;
    return bless { map { $_ => $self->{$_} } grep { index($_, lc $uuid) == 0 } keys %$self }, ref $self;
}

sub _range_text ($low, $high) { return $low == $high ? $low : "$low-$high" }

sub _merged (@ranges) {
    my @merged;
    for my $range (sort { $a->[0] <=> $b->[0] } @ranges) {
        if (@merged && $range->[0] <= $merged[-1][1] + 1) { $merged[-1][1] = max $merged[-1][1], $range->[1] }
        else                                              { push @merged, [@$range] }
    }
    return \@merged;
}

sub _without ($range, $cut) {
    return $range if $cut->[1] < $range->[0] || $cut->[0] > $range->[1];
    return grep { $_->[0] <= $_->[1] } [$range->[0], $cut->[0] - 1], [$cut->[1] + 1, $range->[1]];
}

1;
