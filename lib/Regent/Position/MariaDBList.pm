package Regent::Position::MariaDBList;

use v5.26;
use warnings;
use experimental 'signatures';

# MariaDB GTIDs: the highest sequence number for each pair of domain and server. Within such a pair the
# numbers only rise, so "5" stands for everything that this server wrote in this domain up to 5.

use List::Util qw(max sum0);
use Regent::Util::Error 'fail';

sub parse ($class, $text) {
    my %highest;
    for my $gtid (grep { length } split /,/, ($text // '') =~ s/\s+//gr) {
        my ($origin, $sequence) = $gtid =~ /\A(\d+-\d+)-(\d+)\z/a or fail(corrupt => "'$gtid' is not a GTID");
        $highest{$origin} = 0 + $sequence if $sequence > ($highest{$origin} // -1);
    }
    return bless \%highest, $class;
}

sub text ($self) {
    return join ',', map { "$_-$self->{$_}" } sort keys %$self;
}

sub is_empty ($self)         { return !%$self }
sub contains ($self, $other) { return $other->minus($self)->is_empty }
sub count    ($self)         { return scalar keys %$self }

sub minus ($self, $other) {
    return $self->_only(grep { $self->{$_} > ($other->{$_} // -1) } keys %$self);
}

sub written_by ($self, $server) {
    my $id = $server->{server_id} // return $self->_only;
    return $self->_only(grep { /-\Q$id\E\z/ } keys %$self);
}

# The entries that are later than anything the other list has in their domain.
sub beyond ($self, $other) {
    return $self->_only(grep { $self->{$_} > $other->_highest_in(s/-.*//r) } keys %$self);
}

# By how many transactions. A domain's numbers rise by one.
sub lead_over ($self, $other) {
    my $ahead = $self->latest->beyond($other);
    return sum0 map { $ahead->{$_} - max 0, $other->_highest_in(s/-.*//r) } keys %$ahead;
}

# The last GTID of each domain: the form that gtid_slave_pos takes.
sub latest ($self) {
    my %seen;
    return $self->_only(grep { !$seen{s/-.*//r}++ } sort { $self->{$b} <=> $self->{$a} || $a cmp $b } keys %$self);
}

# As text, with each domain's last GTID after its others: the form that gtid_binlog_state takes.
sub in_order ($self) {
    return join ',', map { "$_-$self->{$_}" } sort { $self->{$a} <=> $self->{$b} || $b cmp $a } keys %$self;
}

sub _highest_in ($self, $domain) {
    return max - 1, map { $self->{$_} } grep { index($_, "$domain-") == 0 } keys %$self;
}

sub _only ($self, @origins) { return bless { $self->%{@origins} }, ref $self }

1;
