package Regent::Server::Privileges;

use v5.26;
use warnings;
use experimental 'signatures';

# The privileges that Regent's account needs, and which of them SHOW GRANTS does not list.

use Exporter 'import';
use List::Util 'any';

our @EXPORT_OK = qw(missing_from lets_replicate);

# Each has the releases that need it (from, until), and `for`, if a failover can do without it.
my %NEEDED = (
    mariadb => [
        { privilege => 'RELOAD' },
        { privilege => 'PROCESS' },
        { privilege => 'SUPER',                    until => 110_000 },
        { privilege => 'BINLOG MONITOR',           from  => 100_502 },
        { privilege => 'READ_ONLY ADMIN',          from  => 101_100 },
        { privilege => 'CONNECTION ADMIN',         from  => 110_000 },
        { privilege => 'REPLICATION SLAVE ADMIN',  from  => 110_000 },
        { privilege => 'REPLICATION MASTER ADMIN', from  => 110_000 },
        { privilege => 'EVENT',                    for   => 'moving scheduled events' },
        { privilege => 'SELECT',                   for   => 'a rewind' },
        { privilege => 'BINLOG ADMIN',             from  => 110_000, for => 'a rewind' },
        { privilege => 'BINLOG REPLAY',            from  => 110_000, for => 'a rewind' },
    ],
    mysql => [
        { privilege => 'RELOAD' },
        { privilege => 'PROCESS' },
        { privilege => 'REPLICATION SLAVE' },
        { privilege => 'SUPER',                   until => 80_000 },
        { privilege => 'REPLICATION_SLAVE_ADMIN', from  => 80_000, or  => 'SUPER' },
        { privilege => 'SYSTEM_VARIABLES_ADMIN',  from  => 80_000, or  => 'SUPER' },
        { privilege => 'CONNECTION_ADMIN',        from  => 80_000, or  => 'SUPER' },
        { privilege => 'SYSTEM_USER',             from  => 80_016, for => q{ending administrators' sessions} },
        { privilege => 'EVENT',                   for   => 'moving scheduled events' },
        {
            privilege => 'SET_USER_ID',
            from      => 80_000,
            until     => 80_200,
            or        => 'SUPER',
            for       => 'moving scheduled events'
        },
        { privilege => 'SET_ANY_DEFINER',      from => 80_200, or  => 'SUPER', for => 'moving scheduled events' },
        { privilege => 'TRANSACTION_GTID_TAG', from => 80_300, for => 'a repair of tagged GTIDs' },
        { privilege => 'SELECT',       on   => 'performance_schema.*' },
        { privilege => 'SELECT',       for  => 'a rewind' },
        { privilege => 'BACKUP_ADMIN', from => 80_017,         for => 'a reseed' },
        { privilege => 'CLONE_ADMIN',  from => 80_017,         for => 'a reseed' },
        { privilege => 'INSERT',       on   => 'mysql.plugin', for => 'loading plugins' },
        { privilege => 'BINLOG_ADMIN', from => 80_000,         or  => 'SUPER', for => 'a rewind' },
    ],
);

# Gives { privilege, on, is_essential, needed_for } for each.
sub missing_from ($dialect, @grants) {
    my %has = _granted(@grants);
    my @missing;
    for my $need ($NEEDED{ $dialect->flavor }->@*) {
        next if $dialect->release < ($need->{from} // 0) || $need->{until} && $dialect->release >= $need->{until};
        my $on   = $need->{on} // '*.*';
        my %held = map { ($has{$_} // {})->%* } '*.*', $on =~ s/\..*/.*/r, $on;
        next if any { $held{$_} } $need->{privilege}, $need->{or} // (), 'ALL PRIVILEGES';
        push @missing,
            {
            privilege    => $need->{privilege},
            on           => $on,
            is_essential => $need->{for} ? 0 : 1,
            needed_for   => $need->{for}
            };
    }
    return @missing;
}

sub lets_replicate (@grants) {
    my %has = _granted(@grants);
    return any { $has{'*.*'}{$_} } 'REPLICATION SLAVE', 'ALL PRIVILEGES';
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
