package Regent::Node::Prefetch::Statement;

use v5.26;
use warnings;
use experimental 'signatures';

# Takes the table and the condition out of a plain UPDATE or DELETE. The condition is rebuilt from names, numbers,
# strings and comparisons alone, so no function, variable or subquery of the statement is ever run.

my $NAME   = qr/[A-Za-z_][\w\$]*|`[^`\\\n]+`/a;
my $STRING = qr/'(?:[^'\\]|\\.|'')*'/s;
my %ESCAPE = (n => "\n", t => "\t", r => "\r", 0 => "\0");

# Returns (schema or undef, table, condition), or nothing.
sub parse ($sql) {
    my @tokens =
        grep { !m{\A(?:\s|/\*(?![!M]))} } $sql =~ m{\G(\s+|/\*.*?\*/|$STRING|$NAME|\d+(?:\.\d+)?|<=>|[<>!]=|<>|.)}gs;
    my $verb = uc(shift @tokens // '');
    shift @tokens while @tokens && $tokens[0] =~ /\A(?:LOW_PRIORITY|QUICK|IGNORE|FROM)\z/i;
    return if $verb ne 'UPDATE' && $verb ne 'DELETE' || @tokens < 4;

    my @table = $tokens[1] eq '.' ? (splice @tokens, 0, 3)[0, 2] : (undef, shift @tokens);
    return if uc($tokens[0] // '') ne ($verb eq 'UPDATE' ? 'SET' : 'WHERE') || grep { uc eq 'SELECT' } @tokens;
    1 while @tokens && uc shift @tokens ne 'WHERE';

    my @condition;
    for my $token (@tokens) {
        last   if $token =~ /\A(?:ORDER|LIMIT|RETURNING|;)\z/i;
        return if $token =~ /\A(?:INTO|FOR|LOCK|UNION|PROCEDURE|NEXT|GROUP|HAVING)\z/i;
        return if $token eq '(' && @condition && $condition[-1] !~ /\A(?:IN|AND|OR|NOT|[(,=])\z/i;
        push @condition,
              $token =~ /\A$STRING\z/                                           ? _literal($token)
            : $token =~ /\A(?:$NAME|\d+(?:\.\d+)?|[-+(),.<>=]|<=>|[<>!]=|<>)\z/ ? $token
            :                                                                     return;
    }
    return @condition ? ((map { defined ? s/\A`|`\z//gr : undef } @table), join ' ', @condition) : ();
}

sub _literal ($string) {
    my $text = substr($string, 1, -1) =~ s/''|\\(.)/defined $1 ? $ESCAPE{$1} \/\/ $1 : q{'}/gesr;
    return q{_utf8mb4 x'} . unpack('H*', $text) . q{'};
}

1;
