package Regent::Server::Privileges;

use v5.26;
use warnings;
use experimental 'signatures';

# The privileges that Regent's account needs, and which of them SHOW GRANTS does not list.

use Exporter 'import';
use List::Util 'any';

our @EXPORT_OK = qw(missing_from);

# Each is [privilege, whether a failover needs it, the first release, the first one after it, what serves instead].
my %NEEDED = (
    mariadb => [
        ['RELOAD',                   1],
        ['PROCESS',                  1],
        ['SUPER',                    1, 0, 100_502],
        ['BINLOG MONITOR',           1, 100_502],
        ['READ_ONLY ADMIN',          1, 101_100],
        ['SUPER',                    1, 100_502, 110_000],
        ['CONNECTION ADMIN',         1, 110_000],
        ['REPLICATION SLAVE ADMIN',  1, 110_000],
        ['REPLICATION MASTER ADMIN', 1, 110_000],
        ['EVENT',                    0],
    ],
    mysql => [
        ['RELOAD',                  1],
        ['PROCESS',                 1],
        ['REPLICATION SLAVE',       1],
        ['SUPER',                   1, 0,      80_000],
        ['REPLICATION_SLAVE_ADMIN', 1, 80_000, undef, 'SUPER'],
        ['SYSTEM_VARIABLES_ADMIN',  1, 80_000, undef, 'SUPER'],
        ['CONNECTION_ADMIN',        1, 80_000, undef, 'SUPER'],
        ['SYSTEM_USER',             0, 80_016],
        ['EVENT',                   0],
        ['SET_USER_ID',             0, 80_000, 80_200, 'SUPER'],
        ['SET_ANY_DEFINER',         0, 80_200, undef,  'SUPER'],
    ],
);

# Gives { privilege, on, is_essential } for each.
sub missing_from ($dialect, @grants) {
    my %has = _granted(@grants);
    return if $has{'*.*'}{'ALL PRIVILEGES'};

    my @missing;
    for my $need ($NEEDED{ $dialect->flavor }->@*) {
        my ($privilege, $is_essential, $from, $until, @instead) = @$need;
        next if $dialect->release < ($from // 0) || $until && $dialect->release >= $until;
        next if any { $has{'*.*'}{$_} } $privilege, @instead;
        push @missing, { privilege => $privilege, on => '*.*', is_essential => $is_essential };
    }
    my $reads_schema = any { $has{$_}{SELECT} || $has{$_}{'ALL PRIVILEGES'} } '*.*', 'performance_schema.*';
    push @missing, { privilege => 'SELECT', on => 'performance_schema.*', is_essential => 0 }
        if $dialect->flavor eq 'mysql' && !$reads_schema;
    return @missing;
}

sub _granted (@grants) {
    my %has;
    for my $grant (@grants) {
        my ($privileges, $object) = $grant =~ /\AGRANT (.+?) ON (\S+) TO / or next;
        $has{ $object =~ tr/`\\//dr }{$_} = 1 for split /,\s*/, $privileges;
    }
    return %has;
}

1;
